"""From a hierarchy file and a data folder to a checked plan and samples."""
