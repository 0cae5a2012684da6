"""An empirical test of the privacy claim. (`capc.audit` is the function.)"""
