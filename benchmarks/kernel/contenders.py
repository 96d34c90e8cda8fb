"""sphere_knn and its alternatives, each as a function from queries to [N, G] scores.

All are fitted beforehand, map the queries as part of their time, and work in chunks, which is
faster than one large batch.
"""

from collections.abc import Callable
from importlib.util import find_spec

import torch
from cases import Case
from torch import Tensor

from sphere_knn import Backend, DensityIndex, Mode
from sphere_knn.bank import Bank, build_banks
from sphere_knn.estimators import fit_density

Scorer = Callable[[Tensor], Tensor]
Search = Callable[[int, Tensor], tuple[Tensor, Tensor]]  # group, tangents -> kdist, indices

OURS, PLAIN = "sphere_knn", "plain torch"


def contenders(case: Case, backend: Backend, mode: Mode) -> dict[str, Scorer]:
    k, estimator = case.shape.k, case.shape.estimator
    index = DensityIndex(case.references, k)
    (bank,) = build_banks(case.references, "tangent")
    weights = fit_density(bank, estimator, k).weight
    searches = {"eager": eager_search(bank, k, mode)}
    if not case.queries.is_cuda and find_spec("sklearn"):
        searches["scikit-learn"] = sklearn_search(bank, k)
    if not case.queries.is_cuda and find_spec("faiss"):
        searches["FAISS"] = faiss_search(bank, k)
    return {
        OURS: lambda queries: index.score(queries, estimator, backend, mode),
        PLAIN: plain_torch(bank, weights, k, mode),
        **{name: group_by_group(search, bank, weights) for name, search in searches.items()},
    }


def plain_torch(bank: Bank, weights: Tensor, k: int, mode: Mode) -> Scorer:
    """The same identity as sphere_knn, as one product and one `topk` per chunk."""
    points = bank.points.flatten(0, 1).to(torch.float16 if mode == "fast" else torch.float32)

    def score(queries: Tensor) -> Tensor:
        angles = (queries @ bank.means.T).clamp_(-1, 1).acos_()
        factor = -2 / torch.sinc(angles / torch.pi)
        dots = (queries.to(points.dtype) @ points.T).unflatten(1, (len(bank), -1))
        partial = torch.addcmul(bank.sq_norms, dots, factor[..., None])
        nearest, indices = partial.topk(k, largest=False, sorted=False)
        kdist = (nearest.amax(2) + angles**2).sqrt()
        return kdist * weights.expand(len(queries), -1, -1).gather(2, indices).mean(2)

    return in_chunks(score, rows=max((2**28 if points.is_cuda else 2**21) // len(points), 256))


def group_by_group(search: Search, bank: Bank, weights: Tensor) -> Scorer:
    """Log-map the queries at each group's mean, and hand them to a Euclidean search."""

    def score_group(queries: Tensor, group: int) -> Tensor:
        cosines = queries @ bank.means[group]
        across = torch.addr(queries, cosines, bank.means[group], alpha=-1)
        sines = across.norm(dim=1)
        kdist, indices = search(group, across.mul_((torch.atan2(sines, cosines) / sines)[:, None]))
        return kdist * weights[group][indices].mean(1)

    def score(queries: Tensor) -> Tensor:
        return torch.stack([score_group(queries, group) for group in range(len(bank))], 1)

    return in_chunks(score, rows=2**28 // max(bank.points.shape[1:]) if weights.is_cuda else 4096)


def eager_search(bank: Bank, k: int, mode: Mode) -> Search:
    def search(group: int, tangents: Tensor) -> tuple[Tensor, Tensor]:
        # TF32 has the 10-bit mantissa of float16.
        torch.set_float32_matmul_precision("high" if mode == "fast" else "highest")
        distances = torch.cdist(tangents, bank.points[group])
        torch.set_float32_matmul_precision("highest")
        nearest, indices = distances.topk(k, largest=False, sorted=False)
        return nearest.amax(1), indices

    return search


def sklearn_search(bank: Bank, k: int) -> Search:
    from sklearn.neighbors import NearestNeighbors

    models = [
        NearestNeighbors(n_neighbors=k, algorithm="brute").fit(p) for p in bank.points.numpy()
    ]

    def search(group: int, tangents: Tensor) -> tuple[Tensor, Tensor]:
        distances, indices = models[group].kneighbors(tangents.numpy())
        return torch.from_numpy(distances[:, -1]), torch.from_numpy(indices)

    return search


def faiss_search(bank: Bank, k: int) -> Search:
    import faiss

    indexes = [faiss.IndexFlatL2(points.shape[1]) for points in bank.points]
    for index, points in zip(indexes, bank.points.numpy(), strict=True):
        index.add(points)

    def search(group: int, tangents: Tensor) -> tuple[Tensor, Tensor]:
        squares, indices = indexes[group].search(tangents.numpy(), k)
        return torch.from_numpy(squares[:, -1]).sqrt(), torch.from_numpy(indices)

    return search


def in_chunks(score: Scorer, rows: int) -> Scorer:
    return lambda queries: torch.cat([score(chunk) for chunk in queries.split(rows)])
