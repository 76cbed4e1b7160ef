"""TRL's side of `grpo.py`. It takes a step for each line of input, and prints the seconds."""

import json
import os
import sys
import tempfile
import time
from typing import Any

import datasets
import peft
import transformers
import trl


class Stepper(transformers.TrainerCallback):
    def on_step_begin(self, *_: Any, **__: Any) -> None:
        if not sys.stdin.readline():
            os._exit(0)
        self._start = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        print("step", time.perf_counter() - self._start, flush=True)


def main() -> None:
    job = json.loads(sys.argv[1])
    config = trl.GRPOConfig(
        output_dir=tempfile.gettempdir(),
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": job["peer_dtype"]},
        gradient_checkpointing=False,  # its default, which is on, is slower
        per_device_train_batch_size=job["micro_batch"],
        gradient_accumulation_steps=len(job["chats"]) * job["samples"] // job["micro_batch"],
        num_generations=job["samples"],
        max_completion_length=job["tokens"],
        generation_kwargs={"min_new_tokens": job["tokens"]},
        learning_rate=1e-5,
        max_steps=1000,
        logging_strategy="no",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trl.GRPOTrainer(
        model=job["model"],
        reward_funcs=lambda completions, **_: [
            float(len(own[0]["content"])) for own in completions
        ],
        args=config,
        train_dataset=datasets.Dataset.from_dict({"prompt": job["chats"]}),
        peft_config=peft.LoraConfig(r=job["rank"], target_modules="all-linear"),
        callbacks=[Stepper()],
    ).train()


if __name__ == "__main__":
    main()
