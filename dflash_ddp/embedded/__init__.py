"""The packaged conversations that the default recipe trains on."""
