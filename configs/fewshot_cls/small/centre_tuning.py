# Guo and Zhang's method at CPU scale. Its two stages together train on as many images as ProtoNet's one.
_base_ = "protonet.py"

model = dict(
    neck=dict(type="ChannelAttention", reduction=None),
    head=dict(type="CentreTuningHead", centre_weight=0.001, test_cfg=dict(passes=100, lr=0.1)),
)
train_cfg = dict(max_iters=400)
optim_wrapper = dict(optimizer=dict(lr=0.0005))
custom_hooks = [dict(type="KeepBestHook", interval=200, episodes=300)]
base_stage = dict(
    model=dict(head=dict(_delete_=True, type="PretrainHead", distance="cosine")),
    train_cfg={**_base_.train_cfg, "max_iters": 1200},
    optim_wrapper=dict(type="GuardedOptimWrapper", optimizer=dict(type="Adam", lr=0.002, fused=True)),
    custom_hooks=[dict(type="KeepBestHook", interval=400, episodes=300)],
)

# For `fsdet sweep`: ProtoNet, each of the four components alone, and all of them.
_no_attention = {"model.neck": None}
_no_loss = {"model.head.centre_weight": 0.0}
_no_tuning = {"model.head.test_cfg.passes": 0}
_no_pretraining = {
    "base_stage": None,
    "train_cfg.max_iters": 1600,
    "optim_wrapper.optimizer.lr": 0.002,
    "custom_hooks.0.interval": 400,
}
variants = {
    "ProtoNet": {**_no_attention, **_no_loss, **_no_tuning, **_no_pretraining},
    "attention": {**_no_loss, **_no_tuning, **_no_pretraining},
    "CBAM": {"model.neck.reduction": 16, **_no_loss, **_no_tuning, **_no_pretraining},
    "pre-training": {**_no_attention, **_no_loss, **_no_tuning},
    "centre-loss": {**_no_attention, **_no_tuning, **_no_pretraining},
    "centre-tuning": {**_no_attention, **_no_loss, **_no_pretraining},
    "all": {},
    # Plain Euclidean distance, and the center loss as a mean over the 50 images, as the cross-entropy is.
    "all-rescaled": {"model.head.distance": "euclidean", "model.head.centre_weight": 0.00002},
}
