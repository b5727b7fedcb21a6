@echo off
rem Check this machine and say how to fix it.
"%~dp0launcher\launch.bat" doctor %*
