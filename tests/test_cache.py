import numpy as np
import pytest

from lightning_clip.utils.cache import Cache
from lightning_clip.utils.errors import UserError


@pytest.mark.parametrize("seed", range(10))
def test_a_cache_acts_like_a_dict_whose_first_value_stays(tmp_path, seed):
    random, expected = np.random.default_rng(seed), {}
    for _ in range(6):
        keys = [str(key) for key in random.integers(0, 40, random.integers(1, 12))]
        vectors = random.normal(size=(len(keys), 3)).astype(np.float32)
        Cache(tmp_path, "embeddings", {}).append(keys, vectors)
        for key, vector in zip(keys, vectors, strict=True):
            expected.setdefault(key, vector)
    cache = Cache(tmp_path, "embeddings", {})
    asked = [str(key) for key in random.integers(0, 40, 60)]
    assert cache.missing(asked).tolist() == [key not in expected for key in asked]
    present = [key for key in asked if key in expected]
    assert (cache.read_vectors(present) == [expected[key] for key in present]).all()


def test_identities_do_not_share_entries(tmp_path):
    Cache(tmp_path, "captions", {"model": 1}).append(["a", "b"], ["猫", ""])
    assert Cache(tmp_path, "captions", {"model": 1}).read_texts(["b", "a"]) == ["", "猫"]
    with pytest.raises(UserError):
        Cache(tmp_path, "captions", {"model": 2}).read_texts(["a"])


def test_no_flipped_bit_is_misread(tmp_path):
    cache, vectors = Cache(tmp_path, "embeddings", {}), np.arange(8, dtype="f4").reshape(2, 4)
    cache.append(["a", "b"], vectors)
    (path,) = cache.folder.iterdir()
    intact = path.read_bytes()
    for position in range(len(intact)):
        path.write_bytes(intact[:position] + bytes([intact[position] ^ 4]) + intact[position + 1 :])
        if not cache.missing(["a", "b"]).any():
            assert cache.read_vectors(["a", "b"]).tolist() == vectors.tolist()
