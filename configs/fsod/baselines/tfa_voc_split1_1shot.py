# TFA (Wang et al., ICML 2020): an FPN detector with a cosine classifier, of which only the last layers are fine-tuned.
_base_ = "plain_voc_split1_1shot.py"

few_shot = dict(protocol="generalized")
model = dict(
    backbone=dict(
        num_stages=4, strides=(1, 2, 2, 2), dilations=(1, 1, 1, 1), out_indices=(0, 1, 2, 3), frozen_stages=1
    ),
    neck=dict(type="FPN", in_channels=[256, 512, 1024, 2048], out_channels=256, num_outs=5),
    rpn_head=dict(in_channels=256, feat_channels=256, anchor_generator=dict(scales=[8], strides=[4, 8, 16, 32, 64])),
    roi_head=dict(
        bbox_roi_extractor=dict(out_channels=256, featmap_strides=[4, 8, 16, 32]),
        shared_head=None,
        bbox_head=dict(
            _delete_=True,
            type="Shared2FCBBoxHead",
            in_channels=256,
            num_classes=20,
            cls_predictor_cfg=dict(type="NormedLinear", tempearture=20, bias=False),  # mmdet's spelling
            loss_bbox=dict(type="L1Loss"),
        ),
    ),
    train_cfg=dict(rpn_proposal=dict(nms_pre=2000, max_per_img=1000)),
    test_cfg=dict(rpn=dict(nms_pre=1000)),
)
frozen = ["backbone", "neck", "rpn_head", "roi_head.bbox_head.shared_fcs"]
optim_wrapper = dict(optimizer=dict(lr=0.001))
schedule_scale = 4.0  # the lower learning rate needs a longer schedule than DeFRCN's
