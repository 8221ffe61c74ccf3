# What `fsdet fit` runs on one directory of images per class.
_base_ = "../fewshot_cls/frozen.py"

own_data = dict(data="images", images=None, negatives=None, partial_labels=False, save_examples=True)
few_shot = None
max_per_class = 500
inference_batch_size = None  # by default 8 on a CPU and 32 on CUDA
test_dataloader = dict(_delete_=True, dataset=_base_.test_dataloader.dataset)  # `fit` reads only the pipeline
