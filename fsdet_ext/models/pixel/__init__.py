"""The pixel branch: a second stage that scores and refines the prototype head's boxes on high-resolution crops."""
