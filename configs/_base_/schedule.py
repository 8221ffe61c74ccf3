# Huang et al.'s (2024) optimizer with DeFRCN's batch size and schedules.
# An iteration is one update on `effective_batch` images.
# The top level is the fine-tuning stage. In `base_stage`, `model` and `default_hooks` are merged, and every other
# key overrides the top-level key of the same name.
train_cfg = dict(type="UpdateLoop", effective_batch=16, max_iters=None)  # None: the protocol's, times schedule_scale
schedule_scale = 1.0
optim_wrapper = dict(
    type="GuardedOptimWrapper", max_norm=None, optimizer=dict(type="SGD", lr=0.01, momentum=0.9, weight_decay=5e-5)
)
param_scheduler = dict(type="WarmupDropLR", warmup=0.0, drops=[0.8])
frozen = []
custom_hooks = []

base_stage = dict(
    train_cfg=dict(type="UpdateLoop", effective_batch=16, max_iters=15000),
    optim_wrapper=dict(
        type="GuardedOptimWrapper", max_norm=None, optimizer=dict(type="SGD", lr=0.02, momentum=0.9, weight_decay=5e-5)
    ),
    param_scheduler=dict(type="WarmupDropLR", warmup=1000 / 15000, drops=[10000 / 15000, 13300 / 15000]),
    frozen=[],
    custom_hooks=[],
    randomness=dict(seed=0, deterministic=False),
)
