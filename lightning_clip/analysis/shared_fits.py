"""Scoring many settings of one method, with the work that they have in common done once."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor

from lightning_clip.methods.base import Method, Pool, Queries
from lightning_clip.methods.dat import VARIANT_SETTINGS, Dat
from lightning_clip.methods.dat_star import DatStar
from lightning_clip.methods.prompts import Prompts

Family = dict[int, Any]
"""Unfitted methods that one fit can serve, by their place in the grid."""


def families(methods: list[Method]) -> Iterable[Family]:
    return _grouped(dict(enumerate(methods)), _fit_key)


def family_scores(
    family: Family, prompts: Prompts, pool: Pool, queries: Queries
) -> Iterator[tuple[int, Tensor]]:
    """Each method's place in the grid, and its scores [N, C]."""
    if _shares_work(any_of(family)):
        yield from _dat_scores(family, prompts, pool, queries.embeddings)
    else:
        for index, method in family.items():
            yield index, replace(method).fit(prompts, pool).score(queries)


def any_of(family: Family) -> Any:
    return next(iter(family.values()))


def _shares_work(method: Method) -> bool:
    return type(method) in (Dat, DatStar)  # a subclass may choose or score in its own way


def _fit_key(method: Method) -> Hashable:
    ignored = VARIANT_SETTINGS if _shares_work(method) else ()
    return repr({name: value for name, value in method.settings().items() if name not in ignored})


def _grouped(family: Family, key: Callable[[Any], Hashable]) -> Iterable[Family]:
    groups: dict[Hashable, Family] = defaultdict(dict)
    for index, method in family.items():
        groups[key(method)][index] = method
    return groups.values()


def _dat_scores(
    family: Family, prompts: Prompts, pool: Pool, images: Tensor
) -> Iterator[tuple[int, Tensor]]:
    """Each step is taken once for all the settings that do not change it."""
    fitted = replace(any_of(family)).fit(prompts, pool)
    for same_search in _grouped(family, lambda dat: (dat.metric, dat.shortlist)):
        widest = _variant(fitted, max(same_search.values(), key=lambda dat: dat.k))
        by_density = list(_grouped(same_search, lambda dat: (dat.k, dat.estimator)))
        if widest.uses_shortlist:  # which depends on lambda, so only the fit is shared
            for same_density in by_density:
                first = _variant(fitted, any_of(same_density))
                for index, dat in same_density.items():
                    yield index, _variant(first, dat).score(Queries(images))
            continue
        cosines, class_cosines = fitted.cosines(images), images @ fitted.classes.T
        kinds = [(dat.k, dat.estimator) for dat in map(any_of, by_density)]
        densities = widest.densities(images, kinds).unbind(1)
        for same_density, density in zip(by_density, densities, strict=True):
            for same_lambda in _grouped(same_density, lambda dat: dat.lambda_):
                group_scores = _variant(widest, any_of(same_lambda)).group_scores(cosines, density)
                for index, dat in same_lambda.items():
                    yield index, _variant(widest, dat).class_scores(class_cosines, group_scores)


def _variant(fitted: Dat, unfitted: Dat) -> Dat:
    return fitted.variant(**unfitted.settings())
