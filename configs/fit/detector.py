# What `fsdet fit` runs on labeled boxes. docs/fit.md describes it. A setting that is None is chosen from the data.
_base_ = "../_base_/runtime.py"

own_data = dict(data="images", images=None, negatives=None, unlabeled=[], partial_labels=False, save_examples=True)
model = dict(
    type="FrozenDetector",
    backbone=dict(type="FrozenEncoder", name="vit_small_patch14_dinov2.lvd142m", weights="pretrained", patches=None),
    num_classes=None,
    channels=48,
    adapter=dict(dropout=0.2),
    pixel_branch=dict(image_size=None, channels=48, feature_channels=192),
    train_cfg=dict(classes_per_picture=2, proposals=12),
    test_cfg=dict(
        max_classes=None, min_presence=-1.0, min_proposals=16, likely_score_ratio=0.4, nms_iou=0.45, score_thr=0.005
    ),
)
tile = None  # the tile size in pixels, or 0 for whole images
load_from = None  # a frozen detector's model file, whose head replaces the bundled one as the initial weights
score_threshold = 0.3  # the prior of the class thresholds, and their value without cross-validation

time_budget = None  # in seconds; the schedules and `views` are scaled to it
most_samples = 160  # the images or tiles that are stored beside the model, for `add` and `stream`
views = 4  # the number of times that a sample is encoded: once as it is, and then augmented
most_patches = 150_000  # the limit on all encoded patches, which lowers `views` if necessary
mirror = None  # the classes that keep their label in a mirror; True for all, False for none
rotate = None  # the classes whose augmented copies are rotated by multiples of 90 degrees; True for all, False for none
crop = 0.7  # the minimum size of a training crop, as a fraction of the feature map's
learned_share = None  # the fraction of the weight update that is kept: 1 if max_iters is set, else 0.5 to 1
folds = 3
validation_images = 18  # no further fold is trained once this many images are held out
fold_share = 0.5  # a fold's iterations, as a fraction of max_iters
inference_batch_size = None  # images per forward pass of the encoder

train_dataloader = dict(batch_size=8, num_workers=0, persistent_workers=False, pin_memory=False)
train_cfg = dict(type="UpdateLoop", effective_batch=8, max_iters=None)
optim_wrapper = dict(
    type="GuardedOptimWrapper", max_norm=5.0, optimizer=dict(type="MuonAdam", lr=None, weight_decay=0.1)
)
param_scheduler = dict(type="WarmupDropLR", warmup=0.03, decay=0.7)
# The pixel branch's training overrides the settings above. An iteration has 8 crops of each of its images.
pixel_training = dict(
    train_cfg=dict(effective_batch=4, max_iters=None),
    optim_wrapper=dict(max_norm=None, optimizer=dict(lr=None, weight_decay=0.05)),
)
default_hooks = dict(logger=None, checkpoint=None)
log_level = "WARNING"

# For `own_data.unlabeled`. The tolerances are the AP50 that the validation gate lets the held-out images lose.
self_training = dict(
    type="fsdet_ext.continual.self_training.SelfTraining",
    reviewer=dict(type="NoReviewer"),
    max_images=300,
    tolerance=1.0,
    class_tolerance=10.0,
)
