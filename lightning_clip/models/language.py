"""How likely a causal language model finds each continuation of a text."""

from collections.abc import Sequence
from itertools import takewhile

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from lightning_clip.models.from_transformers import load_model, load_part, load_tokenizer
from lightning_clip.models.weights import check_vocabulary
from lightning_clip.utils.console import progress
from lightning_clip.utils.errors import UserError
from lightning_clip.utils.guest import plain_float32


class LanguageModel:
    """A frozen Hugging Face model: in float32 on the CPU, and as stored on a GPU."""

    def __init__(self, name: str, device: str = "cpu") -> None:
        config = load_part(AutoConfig, name)
        # BERT and its kin load as causal models too, and then look ahead at the answer.
        if config.architectures and not any(
            kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values() or kind.endswith("CausalLM")
            for kind in config.architectures
        ):
            raise UserError(
                f"{name} is a {config.architectures[0]}, not a causal language model. "
                "Set coverage.language_model to one such as openai-community/gpt2."
            )
        self.name, self.device = name, device
        self.tokenizer = load_tokenizer(name)
        check_vocabulary(name, len(self.tokenizer), config.get_text_config().vocab_size)
        dtype = torch.float32 if device == "cpu" else "auto"
        model = load_model(AutoModelForCausalLM, name, dtype=dtype, use_safetensors=True)
        self.model = model.to(device)

    def log_probabilities(self, prefix: str, terms: Sequence[str], batch_size: int) -> list[float]:
        """The natural logarithm of p(" " + term | prefix), over all of the term's tokens."""
        prefix = prefix.rstrip()
        context = self.tokenizer(prefix, verbose=False)["input_ids"]
        texts = self.tokenizer([f"{prefix} {term}" for term in terms], verbose=False)["input_ids"]
        limit = getattr(self.model.config, "max_position_embeddings", None)
        if limit and max(map(len, texts)) > limit:
            raise UserError(f"{self.name} reads {limit:,} tokens at most. Shorten coverage.prefix.")
        found: list[float] = []
        with progress("Scoring terms", len(terms), "term", delay=5) as bar:
            for start in range(0, len(texts), batch_size):
                found += self._score(context, texts[start : start + batch_size]).tolist()
                bar.update(len(found) - bar.n)
        return found

    @torch.inference_mode()
    @plain_float32()
    def _score(self, context: list[int], texts: list[list[int]]) -> Tensor:
        """Padding goes on the right, where a causal model's earlier tokens cannot see it."""
        tokens = pad_sequence([torch.tensor(text) for text in texts], batch_first=True)  # [B, L]
        place = torch.arange(tokens.shape[1])
        present = place < torch.tensor([len(text) for text in texts])[:, None]
        in_term = present & (place >= torch.tensor([_shared(context, t) for t in texts])[:, None])
        logits = self.model(
            tokens.to(self.device), attention_mask=present.long().to(self.device), use_cache=False
        ).logits
        rows, columns = in_term[:, 1:].nonzero(as_tuple=True)  # place i predicts token i + 1
        log_p = logits[rows, columns].float().log_softmax(1).cpu()
        chosen = log_p[torch.arange(len(rows)), tokens[rows, columns + 1]]
        return torch.zeros(len(texts)).index_add_(0, rows, chosen)


def _shared(context: list[int], text: list[int]) -> int:
    """How many first tokens belong to the prefix. Alone, it may end in other tokens."""
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(context, text, strict=False))))
