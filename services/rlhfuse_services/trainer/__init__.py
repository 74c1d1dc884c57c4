"""Updating the actor and the critic."""
