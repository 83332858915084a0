<!-- A puck on two sliders. The camera `marks` sees red at its top left and blue at its bottom right. -->
<mujoco>
  <option timestep="0.002" gravity="0 0 0"/>
  <visual>
    <quality shadowsize="0" offsamples="0" numslices="8" numstacks="4" numquads="1"/>
    <headlight ambient="1 1 1" diffuse="0 0 0" specular="0 0 0"/>
  </visual>
  <default><geom contype="0" conaffinity="0"/></default>
  <worldbody>
    <camera name="above" pos="0 0 3"/>
    <camera name="marks" pos="10 0 2"/>
    <geom type="box" size="1 1 0.01" pos="9 1 0" rgba="1 0 0 1"/>
    <geom type="box" size="1 1 0.01" pos="11 -1 0" rgba="0 0 1 1"/>
    <body name="goal" pos="0.5 0.5 0"><geom name="goal" size="0.1" rgba="0 1 0 1"/></body>
    <body name="marker" mocap="true" pos="-0.5 0.5 0"><geom size="0.1" rgba="1 1 0 1"/></body>
    <body name="puck">
      <joint name="x" type="slide" axis="1 0 0" damping="20"/>
      <joint name="y" type="slide" axis="0 1 0" damping="20"/>
      <geom type="box" size="0.15 0.15 0.05" mass="1" rgba="1 1 1 1"/>
      <site name="puck"/>
    </body>
  </worldbody>
  <actuator>
    <position joint="x" kp="100"/>
    <position joint="y" kp="100"/>
  </actuator>
</mujoco>
