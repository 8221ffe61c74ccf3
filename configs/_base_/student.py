# How a RealtimeDetector trains, in `fit`, `add` and `stream`. This block overrides the settings around it.
student = dict(
    view=dict(
        size=None,  # of a square view, in pixels; by default about twice that of a large box
        zoom=0.3,  # the largest log scale
        stretch=0.15,  # the largest log scale of one axis, by which the other shrinks
        mosaic_probability=None,  # by default 0.5, or 0 if the objects are too large for a quarter of a view
        max_pastes=2,  # objects that are pasted on a view
        object_probability=0.75,  # that a window is placed on an object, and not at random
    ),
    train_dataloader=dict(batch_size=16),
    train_cfg=dict(effective_batch=None, max_iters=None),  # by default a batch has 450,000 pixels
    optim_wrapper=dict(type="GuardedOptimWrapper", optimizer=dict(type="MuonAdam", lr=0.02, weight_decay=0.05)),
    param_scheduler=dict(warmup=0.03, decay=0.7),
)
