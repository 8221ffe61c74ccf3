# What `fsdet fit --preset realtime` runs. docs/realtime.md describes it. None is chosen from the data.
_base_ = ["detector.py", "../_base_/student.py"]

# The settings of detector.py fit `teacher_model`, and the `student` block overrides them for `model`.
teacher_model = {{_base_.model}}
self_training = None  # the unlabeled images train only the student
model = dict(
    _delete_=True,
    type="RealtimeDetector",
    backbone=dict(type="MobileNetStages", name="mobilenetv3_large_100.ra_in1k", weights="pretrained"),
    neck=dict(type="TopDownNeck", channels=64, dilations=[[1], [1, 2], [1]]),
    bbox_head=dict(type="SoftLabelHead", box_size=None),
    num_classes=None,
    image_size=None,
    train_cfg=dict(topk=10, feature_loss_weight=3.0),
)
student = dict(
    tile=None,  # the tile size in pixels, or 0 for whole images
    max_unlabeled=300,  # images or frames, evenly spaced among all
    feature_channels=64,  # the teacher's principal axes that the student imitates; 0 for none
    validation_fraction=0.25,  # of the labeled images, which are held out of the first three quarters of the training
)
