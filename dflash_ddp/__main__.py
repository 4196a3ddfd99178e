"""`python -m dflash_ddp` lists the commands. It imports nothing, so that it answers at once."""

import sys

COMMANDS = {
    "train": "Train a drafter, from prompts or conversations to an evaluated export. Start here.",
    "refresh": "Fine-tune a drafter for new traffic or a changed target, and keep it only if it is better.",
    "evaluate": "Measure a drafter's acceptance length, and its speedup in a server.",
    "regenerate": "Write a data set again with the target model's own answers.",
    "prepare": "Tokenize and pack the data, and report what was kept, cut and skipped.",
    "capture": "Store the target's hidden states, so that training need not load the target.",
    "plan": "Predict a job's memory, its GPU-hours and the best split of its GPUs.",
    "check": "Check a cluster's links, folders and memory before a long run.",
    "warmup": "Fill the compile cache ahead of a run.",
    "stop": "Ask a running job to save its work and end.",
    "export": "Write a drafter that can be served from a checkpoint.",
    "report": "Write a run's HTML report.",
    "bench": "Run the documented benchmarks.",
}


def main(arguments: list[str]) -> None:
    if arguments and arguments[0] in COMMANDS:
        sys.exit(f"Error: a command's name follows a dot, as in: python -m dflash_ddp.{arguments[0]} --help")
    print("dflash_ddp trains DFlash draft models for speculative decoding. These are its commands:\n")
    for name, summary in COMMANDS.items():
        print(f"  {name:<12}{summary}")
    print("\nRun a command with:          python -m dflash_ddp.NAME key=value ...")
    print("See its examples and keys:   python -m dflash_ddp.NAME --help")
    if set(arguments) - {"-h", "--help"}:
        sys.exit("Error: python -m dflash_ddp takes no arguments. Choose one of the commands above.")


if __name__ == "__main__":
    main(sys.argv[1:])
