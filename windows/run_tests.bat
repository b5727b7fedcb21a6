@echo off
rem Run the tests. Arguments go to pytest.
"%~dp0launcher\launch.bat" run_tests %*
