"""What a node does before a job's command, where the job needs it: `python -m ner_trainer.azure.node COMMAND...`.

It checks the environment, fills in the words that a shell cannot be trusted with, and becomes the command. It has to
run in an environment that will not do, so it imports nothing from outside the standard library before that check.
"""

SETTINGS_FILE = "node.json"  # in the job's code
# A word with one of these in front stands for something else. No value of a user's gets into a command with a % in it.
VALUE, TABLE, MODEL = "value%", "table%", "model%"
