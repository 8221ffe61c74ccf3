custom_imports = dict(imports=["fsdet_ext.det"])
default_scope = "mmdet"

precision = "auto"  # bf16 or fp16 if the device supports it, else fp32
accelerate = True  # False keeps mmdet's modules in place of the faster equivalents
randomness = dict(seed=0, deterministic=False)
env_cfg = dict(cudnn_benchmark=False, mp_cfg=dict(opencv_num_threads=0), dist_cfg=dict(backend="nccl"))
env_cfg["dist_cfg"]["timeout"] = 6 * 3600  # seconds: the other ranks wait while rank 0 fills a cache

default_hooks = dict(
    logger=dict(type="LoggerHook", interval=50, log_metric_by_epoch=False, ignore_last=False),
    checkpoint=dict(type="AtomicCheckpointHook", interval=500, max_keep_ckpts=2),
    sampler_seed=None,
)
log_processor = dict(window_size=50, by_epoch=False)
log_level = "INFO"

work_dir = None  # by default work_dirs/<directory>/<config>/<experiment>
cache_dir = None  # by default $FSDET_CACHE, or the user's cache directory
feature_cache_gb = 20  # the size limit of the frozen networks' feature cache; 0 disables it
load_from = None  # a base model to fine-tune, instead of the cached base stage
resume = False
score_threshold = 0.5  # for `fsdet predict` and --show-dir; scoring uses every detection
