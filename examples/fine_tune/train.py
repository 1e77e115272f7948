"""Fine-tune a Hugging Face model to classify text, and resume from the last checkpoint if there is one."""

import argparse
import csv
import glob
import os

from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments, set_seed


def last_checkpoint(folder):
    """`trainer_state.json` is written last, so a checkpoint that a kill cut short is passed over."""
    finished = map(os.path.dirname, glob.glob(os.path.join(folder, "checkpoint-*", "trainer_state.json")))
    return max(finished, key=lambda path: int(path.rpartition("-")[2]), default=None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a hub name or a folder")
    parser.add_argument("--data", default=os.path.join(os.path.dirname(__file__), "reviews.csv"))
    parser.add_argument("--output", default="output")
    parser.add_argument("--steps", type=int, default=12)
    args = parser.parse_args()

    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForSequenceClassification.from_pretrained(args.model, num_labels=2)
    with open(args.data, newline="", encoding="utf-8") as file:
        rows = [{**tokenizer(row["text"], truncation=True), "label": int(row["label"])} for row in csv.DictReader(file)]

    settings = TrainingArguments(
        args.output,
        max_steps=args.steps,
        per_device_train_batch_size=2,
        save_steps=3,
        save_total_limit=2,
        logging_steps=3,
        report_to="none",
    )
    trainer = Trainer(model, settings, train_dataset=rows, processing_class=tokenizer)
    if checkpoint := last_checkpoint(args.output):
        print(f"resuming from {checkpoint}")
    trainer.train(resume_from_checkpoint=checkpoint)
    trainer.save_model(os.path.join(args.output, "final"))


if __name__ == "__main__":
    main()
