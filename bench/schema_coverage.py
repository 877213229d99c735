"""Counts how many real schemas compile, judge their known instances rightly, and can be closed.

    python bench/schema_coverage.py SCHEMAS.jsonl

Each line is {"name", "schema", "tests": [{"valid", "data"}]}, as in guidance-ai/jsonschemabench.
"""

import json
import re
import sys
import time
from collections import Counter
from pathlib import Path

import jsonschema

from radixlm_srt import RequestError, SamplingParams
from radixlm_srt.checkpoint.hub import find_folder
from radixlm_srt.grammar.compiler import Compiler
from radixlm_srt.grammar.constraints import Constraints
from radixlm_srt.grammar.ending import completes
from radixlm_srt.grammar.vocabulary import Vocabulary
from radixlm_srt.text.template_files import load_template
from radixlm_srt.text.tokenizer import Tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def broken_keywords(data: object, schema: dict) -> set[str]:
    validator = jsonschema.validators.validator_for(schema)(schema)
    errors = list(validator.iter_errors(data))
    for error in errors:  # The list grows by the errors within anyOf and the like.
        errors += error.context
    return {error.validator for error in errors}


def in_order(data: object, names: list[str]) -> object:
    """The data with each object's keys in the order of ``names``, and then any others."""
    if isinstance(data, list):
        return [in_order(item, names) for item in data]
    if not isinstance(data, dict):
        return data
    keys = [*(name for name in names if name in data), *data]
    return {key: in_order(data[key], names) for key in keys}


class Coverage:
    """Runs cases through the grammar path, counts the outcomes, and prints each failure."""

    def __init__(self) -> None:
        folder = find_folder(MODEL, quiet=True)
        self.tokenizer = Tokenizer(folder)
        size = self.tokenizer.backend.get_vocab_size()
        eos = self.tokenizer.named_id("eos_token")
        self.compiler = Compiler(Vocabulary(self.tokenizer, size, [eos]))
        template = load_template(folder, self.tokenizer, override=None)
        self.constraints = Constraints(self.compiler, self.tokenizer, template)
        self.counts: Counter[str] = Counter()
        self.slowest_search = 0.0  # seconds

    def run(self, case: dict) -> None:
        self.counts["schemas"] += 1
        try:
            params = SamplingParams(json_schema=case["schema"])
            grammar = self.constraints.build(params, tools=None, thought="none").grammar
        except RequestError as error:
            print(f"{case['name']}: {str(error).splitlines()[0]}")
            return
        self.counts["compiled"] += 1
        self._judge_instances(case, grammar)
        self._search_for_ending(case, grammar)

    def _judge_instances(self, case: dict, grammar: str) -> None:
        matcher = self.compiler.compile(grammar, closable=False).result().matcher
        written = json.loads(grammar)["grammars"][0]["json_schema"]
        names = list(dict.fromkeys(re.findall(r'"([^"]*)": ', grammar)))

        def accepts(data: object) -> bool:
            (ids,) = self.tokenizer.encode([json.dumps(data, ensure_ascii=False)])
            return completes(matcher, ids)

        for test in case["tests"]:
            data, valid = test["data"], test["valid"]
            accepted = accepts(data)
            if accepted == valid:
                outcome = "valid accepted" if valid else "invalid rejected"
            elif accepted and broken_keywords(data, case["schema"]) == {"uniqueItems"}:
                outcome = "repeated items, which steering prevents"
            elif valid and "additionalProperties" in broken_keywords(data, written):
                outcome = "valid rejected for a key that the schema does not name"
            elif valid and accepts(in_order(data, names)):
                outcome = "valid rejected for the order of its keys"
            else:
                outcome = "valid rejected" if valid else "invalid accepted"
                print(f"{case['name']}: wrong for {test}")
            self.counts[outcome] += 1

    def _search_for_ending(self, case: dict, grammar: str) -> None:
        start = time.perf_counter()
        shortest = self.compiler.compile(grammar, closable=True).result().shortest
        self.slowest_search = max(self.slowest_search, time.perf_counter() - start)
        if shortest is None:
            print(f"{case['name']}: no ending found")
            return
        jsonschema.validate(json.loads(self.tokenizer.decode(shortest)), case["schema"])
        self.counts["closable"] += 1


def main(path: Path) -> None:
    coverage = Coverage()
    for line in path.read_text().splitlines():
        coverage.run(json.loads(line))
    seconds = coverage.slowest_search
    print(dict(coverage.counts), f"; the slowest search for an ending took {seconds:.2f} s")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
