"""The image encoder: quick while it is frozen, and its library's own model once it is not."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import chain
from typing import Any, Self

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import normalize

from lightning_clip.config.load import load_config
from lightning_clip.models.backbone import Backbone, load_backbone
from lightning_clip.models.base import ImageModule, Images, InFloat32, Normalise
from lightning_clip.models.fast import Swaps, float32_copy, probe_pixels, speed_up
from lightning_clip.models.int8 import Int8Tower, require_int8
from lightning_clip.models.parts import in_parts
from lightning_clip.utils.errors import UserError
from lightning_clip.utils.guest import as_guest, exact_convolutions


class ClipEncoder(ImageModule):
    """Images to unit embeddings [B, D] in float32. It starts frozen."""

    width: int  # D; a run's encoder does without

    _for_floats = " Floats that are normalised already go to embed_normalised."

    @as_guest()
    def __init__(
        self, model: Mapping[str, Any] | Backbone, fast_path: bool = True, int8: bool = False
    ) -> None:
        """`model` is a config's. A run gives its `Backbone`, for an encoder that never trains."""
        super().__init__()
        if isinstance(model, Backbone):
            backbone = model
        else:
            config = load_config(None, {"model": dict(model)})
            backbone = load_backbone(config.model, config.cache_dir)
            self.hparams.update(model=config.model.model_dump(), fast_path=fast_path, int8=int8)
        if int8:
            require_int8(backbone, fast_path)
        preprocessing, tower = backbone.preprocessing, backbone.image_tower()
        self.preprocess = preprocessing.crop
        scale, offset = preprocessing.scale, preprocessing.offset
        self.normalise = InFloat32(Normalise(scale, offset))
        to_int8 = partial(Int8Tower, scale=scale, offset=offset) if int8 else None
        probe = partial(_probe, self.preprocess(Image.new("RGB", (64, 64))).shape[1:])
        if backbone is model:
            self.tower, self._twin = speed_up(tower, backbone.swaps, probe, fast_path), _Twin()
            if self.tower is not tower and to_int8:
                self.tower = to_int8(self.tower)
            elif self.tower is tower and fast_path and backbone.float32_layers:
                self.tower = InFloat32(tower)  # the cache's key promises no less
        else:
            self.tower = tower
            self._twin = _Twin(backbone.swaps if fast_path else None, probe, to_int8)
            with torch.enable_grad():
                features = probe(tower.requires_grad_(True))
            self.width = features.shape[1]
            _retire_unused_parameters(tower, features)
        self.freeze()

    @classmethod
    def from_pretrained(
        cls,
        name: str = "ViT-B-32",
        pretrained: str = "openai",
        trained_like: str | None = None,
        *,
        fast_path: bool = True,
        int8: bool = False,
    ) -> Self:
        """The first three arguments are those of a config's `model`."""
        model = {"name": name, "pretrained": pretrained, "trained_like": trained_like}
        return cls(model, fast_path, int8)

    def forward(self, batch: Images) -> Tensor:
        return self._embed(self.pixels_of(batch))

    def embed_normalised(self, pixels: Tensor) -> Tensor:
        """For floats [B, 3, H, W] from the transform of the model's own library."""
        if not pixels.is_floating_point():
            raise UserError(f"The pixels are {pixels.dtype}, so not normalised. Call the encoder.")
        return self._embed(pixels)

    def _embed(self, pixels: Tensor) -> Tensor:
        if not len(pixels):  # as on a rank that has no image; the towers cannot reshape it
            return self._embed(pixels.new_zeros(1, *pixels.shape[1:]))[:0]
        tower = self._quickest_tower(pixels)
        is_int8 = isinstance(tower, Int8Tower)

        def features(part: Tensor) -> Tensor:
            if not part.is_floating_point():
                if is_int8:
                    return tower(part)
                part = self.normalise(part)
            return tower(part.to(_first_weight(tower).dtype)).float()

        sizes = getattr(tower, "part_sizes", None)
        if sizes and pixels.is_cpu and (is_int8 or not torch.is_autocast_enabled("cpu")):
            return normalize(in_parts(features, pixels, *sizes), dim=1)
        return normalize(features(pixels), dim=1)

    def _quickest_tower(self, pixels: Tensor) -> nn.Module:
        if not _is_frozen(self.tower):
            self._twin.forget()
            return self.tower
        if self.tower.training:  # as after requires_grad_(False)
            self.tower.eval()
        is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
        return self.tower if is_traced or pixels.requires_grad else self._twin.of(self.tower)

    def train(self, mode: bool = True) -> Self:
        """Frozen, it ignores the mode of a module that holds it, or its batch norms would drift."""
        super().train(mode and not _is_frozen(self))
        self.tower.train(mode and not _is_frozen(self.tower))
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if not (self._twin.swaps and _is_frozen(self.tower)):
            self._twin.forget()
            return super()._apply(fn, recurse)
        self._twin.of(self.tower)  # now, before a cast rounds the weights that it is made from
        super()._apply(fn, recurse)
        self._twin.follow(self.tower, fn)
        return self


class _Twin:
    """A stock tower's fast path. It is no submodule, so optimisers and checkpoints never see it."""

    def __init__(self, swaps: Swaps | None = None, probe: Any = None, to_int8: Any = None) -> None:
        self.swaps, self.probe, self.to_int8 = swaps, probe, to_int8
        self.forget()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Twin, (self.swaps, self.probe, self.to_int8)

    def forget(self) -> None:
        self.fast: nn.Module | None = None
        self.made_from: object = None

    def of(self, tower: nn.Module) -> nn.Module:
        """It is made again whenever the tower's weights have changed."""
        if self.swaps and (mark := _fingerprint(tower)) != self.made_from:
            with torch.inference_mode(False), exact_convolutions():
                stock = float32_copy(tower).eval()
                if (fast := speed_up(stock, self.swaps, self.probe)) is stock:
                    self.fast = self.swaps = None
                else:
                    fast = self.to_int8(fast) if self.to_int8 else fast
                    self.fast, self.made_from = fast.to(_first_weight(tower).dtype), mark
        return tower if self.fast is None else self.fast

    def follow(self, tower: nn.Module, move_or_cast: Callable[[Tensor], Tensor]) -> None:
        if self.fast is not None:
            self.fast._apply(move_or_cast)
            self.made_from = _fingerprint(tower)


def _fingerprint(tower: nn.Module) -> object:
    """torch counts each tensor's changes, except those through `.data`, as in a moving average."""
    weights = list(chain(tower.parameters(), tower.buffers()))
    samples = torch.cat([weight.flatten()[:4].float() for weight in weights]).tolist()
    return samples, [(w.data_ptr(), w.is_inference() or w._version) for w in weights]


def _is_frozen(module: nn.Module) -> bool:
    return not any(weight.requires_grad for weight in module.parameters())


def _first_weight(tower: nn.Module) -> Tensor:
    return next(tower.parameters())


def _probe(size: torch.Size, tower: nn.Module) -> Tensor:
    return tower(probe_pixels(*size).to(_first_weight(tower).device))


def _retire_unused_parameters(tower: nn.Module, features: Tensor) -> None:
    """Those that no embedding depends on, such as `logit_scale`, become buffers: DDP needs that."""
    pending: list[Any] = [features.grad_fn]
    graph = set()
    while pending:
        if (node := pending.pop()) is not None and node not in graph:
            graph.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    used = {node.variable for node in graph if hasattr(node, "variable")}
    for module in tower.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight not in used:
                delattr(module, name)
                module.register_buffer(name, weight.detach())
