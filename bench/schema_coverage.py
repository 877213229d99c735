"""Runs schemas with known instances through the grammar path: python bench/schema_coverage.py SCHEMAS.jsonl

Each line is {"name", "schema", "tests": [{"valid", "data"}]}, as in guidance-ai/jsonschemabench.
"""

import json
import sys
import time
from collections import Counter
from pathlib import Path

import jsonschema

from radixlm_srt import RequestError, SamplingParams
from radixlm_srt.checkpoint.hub import find_folder
from radixlm_srt.grammar.compiler import Compiler
from radixlm_srt.grammar.constraints import Constraints
from radixlm_srt.grammar.vocabulary import Vocabulary
from radixlm_srt.text.chat_template import load_template
from radixlm_srt.text.tokenizer import Tokenizer


def has_unnamed_keys(data: object, grammar: str) -> bool:
    schema = json.loads(grammar)["grammars"][0]["json_schema"]
    errors = list(jsonschema.validators.validator_for(schema)(schema).iter_errors(data))
    for error in errors:
        errors += error.context
    return any(error.validator == "additionalProperties" for error in errors)


def main(path: Path) -> None:
    folder = find_folder("HuggingFaceTB/SmolLM2-135M-Instruct", quiet=True)
    tokenizer = Tokenizer(folder)
    eos = tokenizer.named_id("eos_token")
    compiler = Compiler(Vocabulary(tokenizer, tokenizer.backend.get_vocab_size(), [eos]))
    constraints, counts = Constraints(compiler, tokenizer, load_template(folder, tokenizer, None)), Counter()
    slowest = 0.0
    for case in map(json.loads, path.read_text().splitlines()):
        counts["schemas"] += 1
        try:
            grammar = constraints.build(SamplingParams(json_schema=case["schema"]), None, "none").grammar
        except RequestError as error:
            print(f"{case['name']}: {str(error).splitlines()[0]}")
            continue
        counts["compiled"] += 1
        matcher = compiler.compile(grammar, False).result().matcher
        for test in case["tests"]:
            (ids,), trial = tokenizer.encode([json.dumps(test["data"], ensure_ascii=False)]), matcher.deep_copy()
            accepted = trial.try_consume_tokens(ids) == len(ids) and trial.is_accepting()
            counts[f"{'valid' if test['valid'] else 'invalid'} {'accepted' if accepted else 'rejected'}"] += 1
            if test["valid"] and not accepted and has_unnamed_keys(test["data"], grammar):
                counts["of them, with keys that the schema does not name"] += 1
            elif accepted != test["valid"]:
                print(f"{case['name']}: wrong for {test}")
        start = time.perf_counter()
        shortest = compiler.compile(grammar, True).result().shortest
        slowest = max(slowest, time.perf_counter() - start)
        if shortest is None:
            print(f"{case['name']}: no ending found")
        else:
            jsonschema.validate(json.loads(tokenizer.decode(shortest)), case["schema"])
            counts["closable"] += 1
    print(dict(counts), f"; the slowest search for an ending took {slowest:.2f} s")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
