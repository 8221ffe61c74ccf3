# The settings of `fsdet stream`. See docs/stream.md.
_base_ = ["../_base_/one_by_one.py", "../_base_/student.py"]

reviewer = None  # one of `reviewers`; by default the one that the model names, or "general"
reviewers = dict(
    general=dict(type="PrototypeReviewer", backbone="convnext_tiny.fb_in22k_ft_in1k", weights="pretrained"),
    ellipse=dict(type="EllipseReviewer"),
    none=dict(type="NoReviewer"),
)
most_reviewed = 30  # boxes per frame
spacing = 3  # of consecutive frames, one in this many is reviewed and buffered
replay_pictures = 120  # the capacity of the replay buffer
half_life = 500  # in frames, of a buffered frame's priority
most_versions = 4  # besides the first model
foreground = False
draw = True

# The validation gate, on up to `pictures` held-out images. The tolerances are permitted losses, in points. `steps` are
# the fractions of the trained weight change to try, in order.
guards = dict(trusted=dict(pictures=100, tolerance=1.0, class_tolerance=5.0, f1_tolerance=2.0, steps=[1.0, 0.5]))

# The block for the model's kind is merged into the settings above. `update_after` counts newly buffered frames.
two_stage = dict(
    update_after=10,
    train_cfg=dict(max_iters=24),
    optim_wrapper=dict(optimizer=dict(lr=3e-4)),
    param_scheduler=dict(warmup=0.15, decay=0.5),
    custom_hooks=[dict(type="GuidanceHook", strength=0.1)],
    one_stage_train_cfg=dict(  # RetinaNet's, in place of `assigning` for a detector without an RoI head
        assigner=dict(type="MaxIoUAssigner", pos_iou_thr=0.5, neg_iou_thr=0.4, min_pos_iou=0),
        sampler=dict(type="PseudoSampler"),
        allowed_border=-1,
        pos_weight=-1,
    ),
)
realtime = dict(update_after=60, example_fraction=0.5, student=dict(train_cfg=dict(max_iters=100)))
heads = dict(
    update_after=60,
    pseudo_label_weight=1.5,  # of a fully trusted pseudo-label in a prototype, relative to a labeled box
    copies_per_example=4,  # the example itself, and augmented copies
    max_example_copies=48,  # the maximum total of those
    example_ratio=0.5,  # the ratio of examples to frames in training
    crop=0.7,
    train_dataloader=dict(batch_size=8),
    train_cfg=dict(effective_batch=8, max_iters=60),  # at up to 600 patches per image; fewer for more
    optim_wrapper=dict(
        max_norm=5.0, optimizer=dict(_delete_=True, type="MuonAdam", lr=0.002, weight_decay=0.1), paramwise_cfg=None
    ),
    param_scheduler=dict(warmup=0.03, decay=0.7),
)
default_hooks = dict(logger=None, checkpoint=None)
feature_cache_gb = 0
log_level = "WARNING"
