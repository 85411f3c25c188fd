"""The families of speech models that the command line knows. Each imports its own library when it is used."""
