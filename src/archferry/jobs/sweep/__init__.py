"""`archferry sweep`: one job over many cells of settings. Ray Tune only schedules the runs.

Each run has a run folder of its own and resumes from it, so none of Tune's state is needed again.
"""
