@echo off
rem Draw boxes on pictures. Drop them on this file, or see --help.
"%~dp0launcher\launch.bat" predict_ssd %*
