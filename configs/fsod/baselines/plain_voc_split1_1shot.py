# Plain fine-tuning: Faster R-CNN trained on the base classes, then every layer fine-tuned on the shots.
_base_ = ["../../_base_/faster_rcnn_c4.py", "../../_base_/voc.py"]
