"""Rehearse an Azure ML job or endpoint on this machine."""
