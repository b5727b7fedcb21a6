"""Which run a trainer under ``run`` continues: only an unfinished one of the same command."""
