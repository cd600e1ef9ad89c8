"""BigDL: its protobuf format, and the classes that only it has."""
