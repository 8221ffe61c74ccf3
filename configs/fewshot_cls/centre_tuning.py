# Guo and Zhang (2023) on miniImageNet: channel attention, pre-training, the center loss and center tuning.
_base_ = "../_base_/episodes.py"

few_shot = dict(shot=5)
model = dict(
    neck=dict(type="ChannelAttention", reduction=None),
    head=dict(type="CentreTuningHead", distance="squared", centre_weight=0.001, test_cfg=dict(passes=100, lr=0.1)),
)
train_dataloader = dict(dataset=dict(shot=5))
custom_hooks = [dict(type="KeepBestHook", interval=100, episodes=300)]  # an epoch is 100 episodes

# Guo and Zhang give no pre-training settings. These are 100 epochs of miniImageNet.
base_stage = dict(
    model=dict(head=dict(_delete_=True, type="PretrainHead", distance="cosine")),
    train_cfg=dict(type="UpdateLoop", effective_batch=1, max_iters=30000),
    param_scheduler=dict(type="WarmupDropLR", warmup=0.01, drops=[0.6, 0.85]),
    custom_hooks=[dict(type="KeepBestHook", interval=300, episodes=300)],
)
