"""Several processes and machines, by way of Ray: replicas of the server, and workers for a job.

Ray reads its environment when it is first imported. So enter `session.ray_session` first, and only
then import Ray, or a module here that does.
"""
