"""`warpedit finetune`: files of examples in; a protected LoRA adapter and a report out."""
