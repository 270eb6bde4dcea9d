"""The records that pass between the stages: problems, catalogs, measurements, revisions and trees."""
