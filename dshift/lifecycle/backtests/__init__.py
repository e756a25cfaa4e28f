"""`backtest`: replaying the real job over a table's past periods, under each policy.

`periods.py` cuts the times into periods, and `feed.py` lays the rows out as the files that a job would have been sent.
`policies.py` writes each policy's job file, `backtest.py` runs those night by night, and `measuring.py` judges them.
"""
