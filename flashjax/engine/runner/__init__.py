"""Running a `SchedulerOutput` on the device. It never sees the scheduler or a `Request`."""
