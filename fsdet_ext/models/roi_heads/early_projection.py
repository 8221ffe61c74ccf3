"""An exact optimization of C4 detectors for a CPU.

RoIAlign is linear, so it commutes with the two 1x1 convolutions that read res5's input. They run once on the feature
map instead of once per RoI, and their biases are added after pooling. Sparse pooling then computes only the bins that
their strides keep. torchvision's kernel cannot skip bins, and would pool 2.5 times as many values as without this.
"""

from collections.abc import Sequence

import torch
from mmcv.ops import RoIAlign
from mmdet.models.backbones.resnet import Bottleneck
from mmdet.models.roi_heads import BaseRoIHead, ResLayer, SingleRoIExtractor, StandardRoIHead
from torch import Tensor, nn
from torch.nn import functional as F

from fsdet_ext.engine.precision import autocast
from fsdet_ext.models.layers.fused_conv import FusedConv2d
from fsdet_ext.models.layers.mixins import add_mixin, get_original_class
from fsdet_ext.models.roi_heads.affine_roi_extractor import AffineRoIExtractor
from fsdet_ext.models.roi_heads.matmul_roi_extractor import MatmulRoIExtractor, compute_bin_weights, pool_sparsely

_CHUNK_SIZE = 128  # RoIs per pass through res5, so that their activations stay in the CPU's cache


def enable_early_projection(roi_head: BaseRoIHead) -> None:
    """Add `EarlyProjection` to a stock C4 RoI head whose batch norms are folded. Leave any other head unchanged."""
    if get_original_class(roi_head) is not StandardRoIHead or not roi_head.with_shared_head or roi_head.with_mask:
        return
    if get_original_class(roi_head.shared_head) is not ResLayer or not _get_pooling_geometry(roi_head):
        return
    block = _get_blocks(roi_head)[0]
    if type(block) is not Bottleneck or block.with_plugins or len(block.downsample or ()) != 2:
        return
    if isinstance(block.conv1, FusedConv2d) and isinstance(block.downsample[0], FusedConv2d):
        add_mixin(roi_head, EarlyProjection)
        add_mixin(roi_head.bbox_roi_extractor, OptionalPooling)


class OptionalPooling(nn.Module):
    """An RoI extractor's mixin. With `pool=False` it returns the maps that it would pool, and its hooks still run."""

    def forward(self, feats: Sequence[Tensor], *args: object, pool: bool = True, **kwargs: object) -> object:
        if pool:
            return super().forward(feats, *args, **kwargs)
        return self.affine(feats) if isinstance(self, AffineRoIExtractor) else feats


class EarlyProjection(StandardRoIHead):
    """A mixin that projects the feature map before pooling it."""

    def _bbox_forward(self, x: Sequence[Tensor], rois: Tensor) -> dict[str, Tensor]:
        block = _get_blocks(self)[0]
        convs = block.conv1, block.downsample[0]
        if not len(rois) or rois.device.type != "cpu" or not all(conv.is_fused for conv in convs):
            return super()._bbox_forward(x, rois)
        dtype = getattr(self.shared_head, "autocast_dtype", torch.float32)
        bin_count, stride = _get_pooling_geometry(self)
        (feature_map,) = self.bbox_roi_extractor(x[:1], rois, pool=False)
        feature_map = feature_map.permute(0, 2, 3, 1).to(dtype)  # (batch, height, width, channels)
        projections = []
        for conv in convs:
            weight, bias = conv.get_weights(dtype)
            projections.append((F.linear(feature_map, weight.flatten(1)).float(), bias, conv.stride[0]))
        chunks = []
        for chunk in rois.split(_CHUNK_SIZE):
            rows, columns = compute_bin_weights(chunk, bin_count, stride, feature_map.shape[1:3])
            hidden, shortcut = (
                pool_sparsely(projected, chunk[:, 0].long(), rows[:, ::step], columns[:, ::step]).add(bias).to(dtype)
                for projected, bias, step in projections
            )
            with autocast(rois.device, dtype):
                chunks.append(self._finish_shared_head(hidden.permute(0, 3, 1, 2), shortcut.permute(0, 3, 1, 2)))
        bbox_feats = torch.cat(chunks).float()
        cls_score, bbox_pred = self.bbox_head(bbox_feats)
        return {"cls_score": cls_score, "bbox_pred": bbox_pred, "bbox_feats": bbox_feats}

    def _finish_shared_head(self, hidden: Tensor, shortcut: Tensor) -> Tensor:
        """Run res5 from the outputs of its first block's `norm1` and `downsample`."""
        first, *remaining = _get_blocks(self)
        x = first.relu(first.norm2(first.conv2(first.relu(hidden.clone()))))  # `relu` is in place
        x = first.relu(first.norm3(first.conv3(x)).add_(shortcut))
        for block in remaining:
            x = block(x)
        return x


def _get_blocks(roi_head: StandardRoIHead) -> Sequence[Bottleneck]:
    return getattr(roi_head.shared_head, f"layer{roi_head.shared_head.stage + 1}")


def _get_pooling_geometry(roi_head: StandardRoIHead) -> tuple[int, ...]:
    """Return the bins per axis and the stride, or () unless the extractor computes what `pool_sparsely` does."""
    extractor = roi_head.bbox_roi_extractor
    extractor_class = get_original_class(extractor)
    if extractor_class is MatmulRoIExtractor:
        return extractor.output_size, extractor.stride
    if extractor_class not in (SingleRoIExtractor, AffineRoIExtractor) or len(extractor.roi_layers) != 1:
        return ()
    layer = extractor.roi_layers[0]
    if type(layer) is not RoIAlign or (layer.aligned, layer.pool_mode, layer.sampling_ratio) != (True, "avg", 0):
        return ()
    height, width = layer.output_size
    return (height, extractor.featmap_strides[0]) if height == width else ()
