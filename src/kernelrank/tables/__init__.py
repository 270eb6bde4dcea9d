"""Config tables: a model's picks, written under the keys that another library looks up."""
