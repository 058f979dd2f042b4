from tests.project.config import config

urlpatterns = []

if config.admin:
    from django.contrib import admin
    from django.urls import path

    urlpatterns += [path("admin/", admin.site.urls)]
