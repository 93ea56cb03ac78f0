"""`headrace batch`: answers a JSONL file of requests.

A run can be interrupted and resumed. It keeps no state except the output file, whose results show which input lines are
done.
"""
