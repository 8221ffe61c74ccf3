# The ablation of Huang, Dou and Xiao (2024), for `fsdet sweep`. Each variant is scored with and without calibration.
_base_ = "voc_split1_1shot.py"

variants = {
    # Fine-tunes as plain_voc_split1_1shot.py does.
    "plain": {
        "model.neck": None,
        "model.roi_head.bbox_head.dropout": 0.0,
        "model.test_cfg.rcnn.nms.iou_threshold": 0.4,
        "custom_hooks.0.rpn_scale": 1.0,
        "custom_hooks.0.rcnn_scale": 1.0,
        "schedule_scale": 0.05,
    },
    "control": {"model.neck": None},
    "control+amplification": {},
}
