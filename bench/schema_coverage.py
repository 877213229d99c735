"""Counts how many real schemas compile, judge their known instances rightly, and can be closed.

    python bench/schema_coverage.py SCHEMAS.jsonl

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
from radixlm_srt.grammar.ending import completes
from radixlm_srt.grammar.vocabulary import Vocabulary
from radixlm_srt.text.chat_template import load_template
from radixlm_srt.text.tokenizer import Tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def has_unnamed_keys(data: object, grammar: str) -> bool:
    """Whether the data has a key that the grammar's tightened schema forbids."""
    schema = json.loads(grammar)["grammars"][0]["json_schema"]
    validator = jsonschema.validators.validator_for(schema)(schema)
    errors = list(validator.iter_errors(data))
    for error in errors:  # The list grows by the errors within anyOf and the like.
        errors += error.context
    return any(error.validator == "additionalProperties" for error in errors)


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
        for test in case["tests"]:
            (ids,) = self.tokenizer.encode([json.dumps(test["data"], ensure_ascii=False)])
            accepted = completes(matcher, ids)
            truth = "valid" if test["valid"] else "invalid"
            verdict = "accepted" if accepted else "rejected"
            self.counts[f"{truth} {verdict}"] += 1
            if test["valid"] and not accepted and has_unnamed_keys(test["data"], grammar):
                self.counts["of them, with keys that the schema does not name"] += 1
            elif accepted != test["valid"]:
                print(f"{case['name']}: wrong for {test}")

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
