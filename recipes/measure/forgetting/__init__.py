"""Learning against forgetting, in fine-tuning."""
