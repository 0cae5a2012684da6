"""One token of Hot PATE: the secure tally beside the teachers' forward pass, and the memory of 512 teachers.

python benchmarks/tokens.py RECORDS.jsonl COLUMN
"""

import resource
import sys
import time
from contextlib import closing
from statistics import median

from capc.engines.base import Setup
from capc.engines.secure import SecureEngine
from capc.hot_pate.prompting import Prompting
from capc.hot_pate.texts import read_texts
from capc.hot_pate.transformer import Prompted, Transformer
from capc.mechanisms.tokens import Prompt, Tokens
from capc.net.consortium import NO_TASK, Policy
from capc.progress import silent

MODEL, TEACHERS, REPEATS = "HuggingFaceTB/SmolLM2-135M-Instruct", 512, 3


def measure(model: Transformer, teachers: Prompted) -> None:
    tokens, count = model.encode("What is the best way to learn a language?"), len(teachers)
    policy = Policy(epsilon=8, delta=1e-5, public_queries=True)
    print(
        "| ensemble | forward pass, s | tally, s | rest of the round, s | tally, MB |\n" + "| --- " * 5 + "|"
    )
    with closing(SecureEngine(Setup([[teachers]], NO_TASK, policy, (), silent))) as engine:
        for ensemble in ("homogeneous", "heterogeneous"):
            settings = {"vocabulary": teachers.vocabulary, "tokenizer": teachers.tokenizer, "draw": 0x5555}
            mechanism, rows = Tokens(30, threshold=count / 2, ensemble=ensemble, **settings), []
            for length in range(1, REPEATS + 1):
                started = time.perf_counter()
                list(teachers.logits(tokens[:length]))
                forward = time.perf_counter() - started
                # The logits are kept, so the round holds everything else: sampling, both noises, the ledgers.
                costs = engine.ask(Prompt(tokens[:length]).as_row()[None], mechanism).costs
                rows.append(
                    (forward, costs["tally"].seconds, costs["vote"].seconds, costs["tally"].bytes / 1e6)
                )
            print(f"| {ensemble} |", *(f"{median(each):.2f} |" for each in zip(*rows, strict=True)))
    # The cache takes memory only as it fills, so the rest of it is counted and not measured.
    config = model.network.config
    each = 8 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    rest = each * count * (model.prompting.max_tokens - REPEATS) / 2**30
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"Peak memory: {peak:.1f} GiB, and at most {rest:.1f} GiB more for the longest record")


if __name__ == "__main__":
    language = Transformer(MODEL, Prompting())
    measure(language, Prompted(language, read_texts(*sys.argv[1:]).shards(TEACHERS)))
