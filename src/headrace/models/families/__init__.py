"""One file for each model family, text-only or vision-language."""
