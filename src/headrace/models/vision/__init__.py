"""The building blocks of vision encoders, which the vision-language families share."""
