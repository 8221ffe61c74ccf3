"""Label Studio's ML backend protocol, as `label_studio/ml/api_connector.py` of its release 1.23 calls it."""
