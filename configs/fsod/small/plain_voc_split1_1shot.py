# CPU-sized plain fine-tuning, with the schedule and NMS threshold that scored best on held-out training images.
# It has the base stage of voc_split1_1shot.py, so the two differ only in fine-tuning and testing.
_base_ = "voc_split1_1shot.py"

model = dict(
    neck=None,
    calibration=None,
    roi_head=dict(bbox_head=dict(dropout=0.0)),
    test_cfg=dict(rcnn=dict(nms=dict(iou_threshold=0.4))),
)
custom_hooks = []
schedule_scale = 0.05
score_threshold = 0.5
