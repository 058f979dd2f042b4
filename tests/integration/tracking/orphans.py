"""Pool processes that go on after their worker is killed, as they do on all systems but Linux."""

from celery import platforms

platforms.set_pdeathsig = lambda name: None
