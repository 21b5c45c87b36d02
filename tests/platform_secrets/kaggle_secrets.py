"""Stands in for Kaggle's client, which is in no package. The file `vault.json` takes the place of its server."""

import json
from pathlib import Path


class UserSecretsClient:
    def get_secret(self, label):
        return json.loads(Path("vault.json").read_text())[label]
