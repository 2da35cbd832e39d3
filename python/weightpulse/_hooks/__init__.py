"""The private names of other frameworks that weightpulse relies on, in one file for each.

Importing a file checks its NEEDED names. Its OPTIONAL names are those that only some models or
versions have.
"""
