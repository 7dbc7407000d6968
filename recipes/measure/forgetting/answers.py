"""What a chat model says, under stock PEFT, with and without the adapter that the README's command writes.

python -m recipes.measure.forgetting.answers facts

It is asked the taught questions, and ordinary ones that were neither taught nor protected.
"""

import argparse
import json
from pathlib import Path
from typing import Any

from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from recipes.measure.forgetting.language import ordinary_questions, readme_facts
from recipes.measure.forgetting.task import SPLITS


def compare(adapter: Path, facts: list[dict[str, str]], questions: list[str], length: int = 24) -> dict[str, Any]:
    name = json.loads((adapter / "report.json").read_bytes())["model"]
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(name, dtype="float32"), adapter)

    def answers(prompts: list[str]) -> list[str]:
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        inputs: Any = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
        )
        written = model.generate(**inputs, max_new_tokens=length, do_sample=False)
        return tokenizer.batch_decode(written[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)

    taught = answers([fact["prompt"] for fact in facts])
    after = answers(questions)
    with model.disable_adapter():
        before = answers(questions)
    rows = zip(questions, before, after, strict=True)
    changed = [{"question": question, "before": old, "after": new} for question, old, new in rows if old != new]
    return {
        "facts": len(facts),
        "recalled": sum(said == fact["answer"] for said, fact in zip(taught, facts, strict=True)),
        "questions": len(questions),
        "unchanged": len(questions) - len(changed),
        "changed": changed,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("adapter", type=Path)
    parser.add_argument("--split", choices=SPLITS, default="test", help="the defaults were chosen on valid")
    options = parser.parse_args()
    print(json.dumps(compare(options.adapter, readme_facts(), ordinary_questions(options.split)), indent=1))
